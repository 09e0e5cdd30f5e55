"""Runs one CUDA kernel through the driver's API, which needs no toolkit."""
from ctypes import CDLL, byref, c_size_t, c_uint32, c_uint64, c_void_p, pointer

PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry answer(.param .u64 out) {
    .reg .u64 %address;
    .reg .u32 %value;
    ld.param.u64 %address, [out];
    cvta.to.global.u64 %address, %address;
    mov.u32 %value, 42;
    st.global.u32 [%address], %value;
    ret;
}
"""
cuda = CDLL("libcuda.so.1")


def call(name, *arguments):
    if status := getattr(cuda, name)(*arguments):
        raise SystemExit(f"{name}: error {status}")


context, module, kernel, memory, answer = c_void_p(), c_void_p(), c_void_p(), c_uint64(), c_uint32()
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuModuleLoadData", byref(module), PTX)
call("cuModuleGetFunction", byref(kernel), module, b"answer")
call("cuMemAlloc_v2", byref(memory), c_size_t(4))
call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, byref(pointer(memory)), None)
call("cuMemcpyDtoH_v2", byref(answer), memory, c_size_t(4))
assert answer.value == 42
