// Makes another build of PyTorch read its dispatch stubs as the XPU build does, when it is preloaded. That
// one has eight pointers in a stub where the others have seven, followed by padding on x86-64.
#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <variant>

namespace c10 {
enum class DeviceType : int8_t { PrivateUse1 = 20 };
}

namespace at::native {

using Found = std::variant<void*, int>;

struct DispatchStubImpl {
  void* get_call_ptr(c10::DeviceType device, void* plain, void* avx512, void* avx2);
  Found try_get_call_ptr(c10::DeviceType device, void* plain, void* avx512, void* avx2);

  std::array<void*, 8> slots;
};

namespace {

int lookups = 0;

template <class Result>
Result look_up(const char* symbol, DispatchStubImpl* stub, c10::DeviceType device, auto... cpu_kernels) {
  static const auto real =
      reinterpret_cast<Result (*)(DispatchStubImpl*, c10::DeviceType, void*, void*, void*)>(
          dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), symbol));
  if (device != c10::DeviceType::PrivateUse1) return real(stub, device, cpu_kernels...);
  ++lookups;
  DispatchStubImpl shifted = *stub;
  shifted.slots[6] = shifted.slots[7];
  return real(&shifted, device, cpu_kernels...);
}

}  // namespace

void* DispatchStubImpl::get_call_ptr(c10::DeviceType device, void* plain, void* avx512, void* avx2) {
  return look_up<void*>("_ZN2at6native16DispatchStubImpl12get_call_ptrEN3c1010DeviceTypeEPvS4_S4_", this,
                        device, plain, avx512, avx2);
}

Found DispatchStubImpl::try_get_call_ptr(c10::DeviceType device, void* plain, void* avx512, void* avx2) {
  return look_up<Found>("_ZN2at6native16DispatchStubImpl16try_get_call_ptrEN3c1010DeviceTypeEPvS4_S4_", this,
                        device, plain, avx512, avx2);
}

extern "C" int shifted_lookups() { return lookups; }

}  // namespace at::native
