"""CPU tensors that claim to be on a GPU. They refuse what CUDA refuses: above all, to mix with tensors on the host."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 1)  # tensors are cached by device, and other tests use the first
HOST = torch.device("cpu")
PLACE_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
HOST_ONLY = {"numpy", "__array__", "mkldnn_convolution"}
FLOATS_ONLY = {"matmul", "mm", "bmm", "addmm", "linear", "einsum", "interpolate", "avg_pool2d", "max_pool2d"}
INDEXING = {"__getitem__", "__setitem__", "index_put_"}
PLACED_AS_THE_FIRST = {"copy_", "view_as", "expand_as", *INDEXING}
NO_TENSOR_WORK = {"device", "_parse_to", "_has_compatible_shallow_copy_type"}


def is_on_gpu(tensor):
    return vars(tensor).get("is_pretending", False)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def placed(result, on_gpu):
    for tensor in tensors_in(result):
        vars(tensor)["is_pretending"] = on_gpu
    return result


def check_call(name, arguments, tensors):
    """Of a call that has a tensor on the GPU. Scalars may lie anywhere, and so may the indices into a GPU's tensor."""
    assert name not in HOST_ONLY, f"{name} needs the host"
    assert name not in FLOATS_ONLY or tensors[0].is_floating_point(), f"CUDA's {name} takes no integers"
    if name in INDEXING:
        indices, values = tensors_in(arguments[1]), tensors_in(arguments[2:])
        if any(map(is_on_gpu, indices)):
            assert all(is_on_gpu(each) for each in (arguments[0], *values) if each.ndim), f"{name} mixes devices"
    elif name not in PLACED_AS_THE_FIRST:
        assert all(is_on_gpu(each) for each in tensors if each.ndim), f"{name} mixes devices"


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        options = {key: value for key, value in (options or {}).items() if key != "pin_memory"}
        if name in NO_TENSOR_WORK:
            return function(*arguments, **options)
        if name in ("__get__", "__set__"):
            return self._attribute(function, *arguments)

        asked = [each for each in (*arguments, options.get("device")) if isinstance(each, torch.device)]
        if name == "cpu" or options.get("device") == "cpu" or (name == "to" and "cpu" in map(str, arguments[1:])):
            asked.append(HOST)
        if asked:
            return self._move(function, arguments, options, to_gpu=asked[0].type == "cuda")

        tensors = tensors_in((arguments, options))
        if not any(map(is_on_gpu, tensors)):
            return function(*arguments, **options)
        check_call(name, arguments, tensors)
        return placed(function(*arguments, **options), name not in PLACED_AS_THE_FIRST or is_on_gpu(tensors[0]))

    @staticmethod
    def _attribute(function, tensor, *assigned):
        name = function.__self__.__name__
        if assigned and name == "data":
            placed(tensor, is_on_gpu(assigned[0]))
        if name in PLACE_PROPERTIES and is_on_gpu(tensor):
            return PLACE_PROPERTIES[name]
        return placed(function(tensor, *assigned), is_on_gpu(tensor))

    @staticmethod
    def _move(function, arguments, options, to_gpu):
        """Also for functions that make a tensor on a device."""
        arguments = [HOST if isinstance(each, torch.device) else each for each in arguments]
        result = function(*arguments, **options | ({"device": HOST} if "device" in options else {}))
        is_an_input_elsewhere = any(result is each and is_on_gpu(each) != to_gpu for each in tensors_in(arguments))
        return placed(result.clone() if is_an_input_elsewhere else result, to_gpu)
