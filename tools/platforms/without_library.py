"""A plug-in of pytest with which the tests can be collected where the native library cannot be built.

The Python layer registers itself as usual, over operators that do nothing. No test can run.
"""

from unittest import mock

import torch

import torch_anygpu

vars(torch_anygpu)["_library_for"] = mock.Mock()
vars(torch.ops).update(load_library=mock.Mock(), anygpu=mock.MagicMock())
