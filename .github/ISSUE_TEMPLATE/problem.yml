name: Report a problem
description: The device does not start, or gives a wrong result, an error or a crash.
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
