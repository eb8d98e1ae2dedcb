"""An export's C interface, through ctypes."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

from graphc.ir.dtypes import as_dtype

STATUSES = """OK END BAD_ARGUMENT BAD_SIZE BAD_WEIGHTS WRONG_DRIVER WRONG_CARD NO_MEMORY FAULT
    DRIVER_ERROR""".split()
SHARE_WEIGHTS, SHARE_ALL = range(2)
_FENCE = 0x5C


class Failure(Exception):
    pass


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Buffer = _struct(data=c_void_p, bytes=c_size_t)
_Size = _struct(name=c_char_p, bound=c_int64)
_Tensor = _struct(
    name=c_char_p,
    dtype=c_char_p,
    itemsize=c_size_t,
    bytes=c_size_t,
    rank=c_int,
    shape=POINTER(c_int64),
)
_Interface = _struct(
    **{f"{kind}_count": c_int for kind in ("size", "input", "output", "param")},
    sizes=POINTER(_Size),
    **dict.fromkeys(("inputs", "outputs", "params", "streamed"), POINTER(_Tensor)),
)


def buffer_of(array):
    return Buffer(array.ctypes.data, array.nbytes)


class Export:
    """A loaded library. Its functions are methods, which raise for a status that is a failure."""

    def __init__(self, folder, name):
        self.folder, self.name, self.weights = folder, name, folder / f"{name}.safetensors"
        self._library, self.instances = ctypes.CDLL(str(folder / f"lib{name}.so")), []
        self.about = self.function("describe", POINTER(_Interface))().contents
        self.sizes, self.inputs, self.outputs, self.params = (
            {x.name.decode(): x for x in getattr(self.about, f"{kind}s")[:count]}
            for kind in ("size", "input", "output", "param")
            for count in [getattr(self.about, f"{kind}_count")]
        )

    def function(self, name, returns=c_int):
        function = getattr(self._library, f"{self.name}_{name}")
        function.restype = returns
        return function

    def call(self, name, *arguments):
        status = STATUSES[self.function(name)(*arguments)]
        if status not in ("OK", "END"):
            message = self.function("last_error", c_char_p)().decode(errors="replace")
            raise Failure(f"{status}: {message}")
        return status == "OK"

    def size_array(self, sizes):
        return (c_int64 * len(self.sizes))(*(sizes[name] for name in self.sizes))

    def output_shapes(self, **sizes):
        shapes = [(c_int64 * x.rank)() for x in self.outputs.values()]
        for number, shape in enumerate(shapes):
            self.call("output_shape", self.size_array(sizes), number, shape)
        return list(map(tuple, shapes))

    def open(self, weights=..., device=0, sharing=None, how=SHARE_ALL):
        handle, weights = c_void_p(1), self.weights if weights is ... else weights
        path = weights and bytes(weights)
        try:
            if sharing is None:
                self.call("open", byref(handle), device, path)
            else:
                params = sharing.export.function("shared_params", c_void_p)(sharing.handle)
                self.call("open_sharing", byref(handle), c_void_p(params), how, path)
        except Failure:
            assert not handle
            raise
        self.instances.append(Instance(self, handle))
        return self.instances[-1]


class Instance:
    def __init__(self, export, handle):
        self.export, self.handle = export, handle

    def call(self, name, *arguments):
        return self.export.call(name, self.handle, *arguments)

    def run(self, inputs, outputs, sizes=None, stream=None):
        arrays = ((Buffer * len(each))(*each) for each in (inputs, outputs))
        self.call("run", self.export.size_array(sizes), *arrays, c_void_p(stream))

    def __call__(self, feed=None, memory=None, **sizes):
        """Return the outputs, from the host's memory or else by way of a `DeviceMemory`."""
        tensors = self.export.inputs.items()
        inputs = [np.array(feed[key], _dtype(x), order="C") for key, x in tensors]
        shapes = zip(self.export.output_shapes(**sizes), self.export.outputs.values(), strict=True)
        outputs = [np.empty(shape, _dtype(x)) for shape, x in shapes]
        fenced = [np.full(x.nbytes + 64, _FENCE, np.uint8) for x in outputs]
        place = memory.upload if memory else buffer_of
        given, wanted = list(map(place, inputs)), list(map(place, fenced))
        self.run(given, [Buffer(x.data, x.bytes - 64) for x in wanted], sizes)
        if memory:
            self.call("wait")
            fenced = list(map(memory.download, wanted))
        assert all((each[-64:] == _FENCE).all() for each in fenced)
        return [
            a[:-64].view(x.dtype).reshape(x.shape) for a, x in zip(fenced, outputs, strict=True)
        ]

    def rows(self):
        row = _empty(self.export.about.streamed.contents)
        while self.call("next_row", buffer_of(row)):
            yield row.copy()

    def read(self, name):
        value = _empty(self.export.params[name])
        self.call("read_param", name.encode(), buffer_of(value), None)
        return value

    def write(self, name, value):
        self.call("write_param", name.encode(), buffer_of(value), None)

    def close(self):
        self.export.function("close", None)(self.handle)
        self.handle = None


class DeviceMemory:
    """A caller's own use of the driver. Buffers begin `offset` bytes into their allocations."""

    def __init__(self, driver):
        self._driver, self._context, self._addresses, self.offset = driver, c_void_p(), [], 0
        assert not driver.cuInit(0) and not driver.cuDevicePrimaryCtxRetain(byref(self._context), 0)

    def cu(self, name, *arguments):
        assert not self._driver.cuCtxPushCurrent_v2(self._context)
        status = getattr(self._driver, name)(*arguments)
        self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))
        assert not status, name

    def upload(self, array):
        self.cu("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(array.nbytes + 16))
        self._addresses.append(address)
        self._copy(address.value + self.offset, array.ctypes.data, array.nbytes)
        return Buffer(address.value + self.offset, array.nbytes)

    def download(self, buffer, dtype=np.uint8):
        array = np.empty(buffer.bytes, np.uint8)
        self._copy(array.ctypes.data, buffer.data, buffer.bytes)
        return array.view(dtype)

    def close(self):
        for address in self._addresses:
            self.cu("cuMemFree_v2", address)
        self._driver.cuDevicePrimaryCtxRelease_v2(0)

    def _copy(self, to, source, nbytes):
        self.cu("cuMemcpyAsync", c_uint64(to), c_uint64(source), c_size_t(nbytes), None)
        self.cu("cuStreamSynchronize", None)


def _dtype(tensor):
    return as_dtype(tensor.dtype.decode())


def _empty(tensor):
    return np.empty(tensor.shape[: tensor.rank] if tensor.rank else (), _dtype(tensor))
