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

constexpr lang::ProductTuning lean_products(uint32_t matrix_sums = 0, uint32_t register_sums = 32) {
  return {.register_sums = register_sums, .matrix_sums = matrix_sums, .sums_of_runs = 16, .strip_places = 4};
}

constexpr std::array kLeanMatrixTiles = {
    lang::MatrixAttentionTile{.subgroups = 8, .columns = 1, .step = 1},
    lang::MatrixAttentionTile{.subgroups = 4, .columns = 1, .step = 1},
};

constexpr lang::AttentionTuning lean_attention(uint32_t matrix_registers = 0) {
  return {.matrix_tiles = kLeanMatrixTiles,
          .register_sums = 48,
          .matrix_registers = matrix_registers,
          .registers_of_gradients = 8,
          .speed_of_matrices = 2};
}

// Intel's compiler spills with more sums.
constexpr lang::AttentionTuning leanest_attention(uint32_t matrix_registers = 0) {
  lang::AttentionTuning tuning = lean_attention(matrix_registers);
  tuning.register_sums = 32;
  return tuning;
}

// The last is for products with at most one tile for each core.
constexpr std::array kTilesOfNvidia = {
    lang::kMatrixTiles[0],
    lang::kMatrixTiles[1],
    lang::kMatrixTiles[2],
    lang::kMatrixTiles[3],
    lang::ProductTile{.rows = 128, .columns = 128, .depth = 64, .threads = 256, .speed = 430},
};

// With its many registers, one more tile suits heads of 128, and one those that are no multiple of 32.
constexpr auto kAttentionTilesOfNvidia = [] {
  std::array<lang::AttentionTile, lang::kAttentionTiles.size() + 2> tiles = {{
      {.rows = 128, .columns = 128, .threads = 256, .threads_across = 16, .speed = 105, .most_held = 128},
      {.rows = 128, .columns = 64, .threads = 128, .threads_across = 4, .speed = 99, .most_held = 80},
  }};
  std::ranges::copy(lang::kAttentionTiles, tiles.begin() + 2);
  return tiles;
}();

// Lavapipe's time to compile grows with the square of the matrices that a kernel loads.
constexpr std::array kShortSteps = {
    lang::MatrixAttentionTile{.subgroups = 8, .columns = 2, .step = 1, .prefetches = true},
    lang::MatrixAttentionTile{.subgroups = 8, .columns = 1, .step = 1},
};

// The first row that fits holds. NVIDIA's is tuned by timing. The others have the largest tiles that Mesa's
// compilers keep in registers, which `make other-gpus` checks.
constexpr std::array kFamilies = {
    Family{.has = [](Gpu gpu) { return gpu.properties12.driverID == VK_DRIVER_ID_MOLTENVK; },
           .tuning = {.family = "Metal",
                      .products = lean_products(),
                      .attention = lean_attention(),
                      .has_spare_registers = false,
                      .through_metal = true}},
    // Mesa's driver on Metal has a translator of its own, and needs none of the help that SPIRV-Cross does.
    Family{.has = [](Gpu gpu) { return gpu.properties12.driverID == kKosmicKrisp; },
           .tuning = {.family = "KosmicKrisp",
                      .products = lean_products(),
                      .attention = lean_attention(),
                      .has_spare_registers = false}},
    Family{.has = [](Gpu gpu) { return is_by(gpu, kNvidia); },
           .tuning = {.family = "NVIDIA",
                      .products = {.matrix_tiles = kTilesOfNvidia, .matrix_sums = 128},
                      .attention = {.register_tiles = kAttentionTilesOfNvidia,
                                    .register_sums = 192,
                                    .matrix_registers = 224,
                                    .most_shared_bytes = 49152}},
           .rounds_unasked = true,
           .has_one_layout = true},
    Family{.has = is_rdna3,
           .tuning = {.family = "RDNA 3",
                      .products = {.matrix_sums = 64},
                      .attention = {.matrix_registers = 150}}},
    // AMD's own drivers offer matrices before RDNA 3, and emulate them slowly.
    Family{.has = is_rdna, .tuning = {.family = "RDNA"}},
    // With over 128 registers, a SIMD holds a single wave.
    Family{.has = [](Gpu gpu) { return is_by(gpu, kAmd); },
           .matrix_subgroup = 64,
           .tuning = {.family = "GCN",
                      .products = lean_products(),
                      .attention = lean_attention(),
                      .has_spare_registers = false}},
    Family{.has = [](Gpu gpu) { return is_by(gpu, kIntel) && gpu.subgroup_sizes.minSubgroupSize == 16; },
           .matrix_subgroup = 16,
           .tuning = {.family = "Xe2",
                      .products = lean_products(32),
                      .attention = leanest_attention(56),
                      .has_spare_registers = false}},
    // Arc A's matrices are slower than plain tiles.
    Family{.has = [](Gpu gpu) { return is_by(gpu, kIntel); },
           .matrix_subgroup = 8,
           .tuning = {.family = "Xe",
                      .products = lean_products(),
                      .attention = leanest_attention(),
                      .has_spare_registers = false}},
    Family{.has = [](Gpu gpu) { return is_by(gpu, kQualcomm); },
           .matrix_subgroup = 64,
           .tuning = {.family = "Adreno",
                      .products = lean_products(0, 16),
                      .attention = lean_attention(),
                      .has_spare_registers = false}},
    // Its small maps keep their vectors, so that small tests reach those.
    Family{.has = [](Gpu gpu) { return gpu.basics().deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; },
           .matrix_subgroup = 8,
           .tuning = {.family = "software",
                      .products = {.matrix_sums = 128},
                      .attention = {.matrix_tiles = kShortSteps, .register_sums = 64, .matrix_registers = 96},
                      .scalar_places_per_core = 0},
           .has_one_layout = true},
    Family{.has = [](Gpu) { return true; },
           .tuning = {.family = "other",
                      .products = lean_products(32),
                      .attention = leanest_attention(56),
                      .has_spare_registers = false}},
};

}  // namespace

std::span<const Family> families() { return kFamilies; }

const Family& family_of(const Description& gpu) {
  return *std::ranges::find_if(kFamilies, [&](const Family& family) { return family.has(gpu); });
}

}  // namespace anygpu::vulkan
