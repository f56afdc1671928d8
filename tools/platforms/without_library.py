"""A plug-in of pytest with which the tests can be collected where the native library cannot be built.

The Python layer registers itself as usual, over operators that do nothing. No test can run.
"""

from dataclasses import fields
from unittest import mock

import torch

import torch_anygpu

operators = mock.MagicMock()
vars(torch.ops).update(load_library=mock.Mock(), anygpu=operators)
vars(torch.accelerator).update(current_device_index=mock.Mock(return_value=0))
vars(torch._C).update(_dispatch_get_computed_kernel_for_dispatch_key=mock.Mock())
vars(torch._ops).update(_refresh_packet=mock.Mock())  # the mock seems to have every operator already
vars(torch.library).update(register_autograd=mock.Mock(), register_fake=mock.Mock())
vars(torch_anygpu).update(_library_for=mock.Mock())
torch_anygpu.enable()
properties = fields(torch.get_device_module("anygpu").devices.DeviceProperties)
operators.properties.return_value = [0 for one in properties if not one.kw_only]
operators.identities.return_value.__getitem__.return_value = "0" * 32
