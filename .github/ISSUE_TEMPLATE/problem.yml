name: Report a problem
description: The device does not start, is slow, or gives a wrong result, an error or a crash.
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened?
      description: Say what you expected, and add a short program that shows the problem, with its whole output.
    validations:
      required: true
  - type: textarea
    id: info
    attributes:
      label: The output of `python -m torch_anygpu info`
      description: It lists your versions, GPUs and drivers.
      render: text
    validations:
      required: true
  - type: textarea
    id: check
    attributes:
      label: The output of `python -m torch_anygpu check`
      description: It compares your GPU's answers with the CPU's. Leave this empty if `info` found no GPU.
      render: text
  - type: textarea
    id: bench
    attributes:
      label: The output of `python -m torch_anygpu bench`
      description: It times your GPU for about a minute. Add it if the problem is speed, or if you have an AMD, Intel or Apple GPU.
