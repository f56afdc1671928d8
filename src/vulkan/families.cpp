#include "vulkan/targets.h"

namespace anygpu::vulkan {
namespace {

using Gpu = const Description&;

constexpr uint32_t kAmd = 0x1002, kNvidia = 0x10de, kIntel = 0x8086, kQualcomm = 0x5143;

bool is_by(Gpu gpu, uint32_t vendor) { return gpu.basics().vendorID == vendor; }
bool is_rdna(Gpu gpu) { return is_by(gpu, kAmd) && gpu.subgroup_sizes.minSubgroupSize == 32; }

// The generation that brought matrix units also brought dot products of mixed signs.
bool is_rdna3(Gpu gpu) {
  return is_rdna(gpu) && gpu.dot_products.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0;
}

// The first row that fits holds. NVIDIA's is tuned by timing. The others have the largest tiles that Mesa's
// compilers keep in registers, which `make other-gpus` checks.
// clang-format off
constexpr std::array kFamilies = {
    //                                                                                    sums of a thread:
    //                                                             subgroup  family       plain matrix attention strip prefetches Metal
    Family{[](Gpu gpu) { return gpu.properties12.driverID == VK_DRIVER_ID_MOLTENVK; },
                                                                         32, {"Metal",       32,   0,  32,   0, false, true}},
    // Mesa's driver on Metal has a translator of its own, and needs none of the help that SPIRV-Cross does.
    Family{[](Gpu gpu) { return gpu.properties12.driverID == kKosmicKrisp; },
                                                                         32, {"KosmicKrisp", 32,   0,  32,   0, false}},
    Family{[](Gpu gpu) { return is_by(gpu, kNvidia); },                  32, {"NVIDIA",      64, 128, 256, 224, true}, true, true},
    Family{is_rdna3,                                                     32, {"RDNA 3",      64,  64,  64, 150, true}},
    // AMD's own drivers offer matrices before RDNA 3, and emulate them slowly.
    Family{is_rdna,                                                      32, {"RDNA",        64,   0,  64,   0, true}},
    // With over 128 registers, a SIMD holds a single wave.
    Family{[](Gpu gpu) { return is_by(gpu, kAmd); },                     64, {"GCN",         32,   0,  32,   0, false}},
    Family{[](Gpu gpu) { return is_by(gpu, kIntel) && gpu.subgroup_sizes.minSubgroupSize == 16; },
                                                                         16, {"Xe2",         32,  32,  32,   0, false}},
    // Arc A's matrices are slower than plain tiles.
    Family{[](Gpu gpu) { return is_by(gpu, kIntel); },                    8, {"Xe",          32,   0,  32,   0, false}},
    Family{[](Gpu gpu) { return is_by(gpu, kQualcomm); },                64, {"Adreno",      16,   0,  32,   0, false}},
    Family{[](Gpu gpu) { return gpu.basics().deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; },
                                                                          8, {"software",    64, 128, 256, 128, true, false, true}, false, true},
    Family{[](Gpu) { return true; },                                     32, {"other",       32,  32,  32,   0, false}},
};
// clang-format on

}  // namespace

const Family& family_of(const Description& gpu) {
  return *std::ranges::find_if(kFamilies, [&](const Family& family) { return family.has(gpu); });
}

}  // namespace anygpu::vulkan
