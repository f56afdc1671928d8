#include <gtest/gtest.h>

#include "collector.h"
#include "kernels/skeletons.h"
#include "lang/printers.h"

namespace anygpu::kernels {
namespace {

class Skeleton : public testing::Test {
 protected:
  View dense(const Storage& storage, const Dims& shape, int64_t offset = 0, DType dtype = DType::F32) {
    return {&storage, dtype, offset, row_major_strides(shape), offset, offset + product(shape)};
  }

  static Value scaled(Value x, Value factor) { return x * factor; }

  Collector collector_;
  Storage first_ = {&collector_}, second_ = {&collector_};
};

TEST_F(Skeleton, SizesOffsetsAndScalarsShareOneKernel) {
  int64_t offset = 0;
  for (const Dims& shape : {Dims{}, Dims{7}, Dims{1024}, Dims{3, 5, 11}, Dims{4097, 513}}) {
    const auto factor = static_cast<float>(++offset);
    map(collector_, shape, {dense(first_, shape)},
        {scaled, {Operand::element(dense(second_, shape, offset)), Operand::constant(DType::F32, &factor)}});
    EXPECT_EQ(collector_.records.back().key, collector_.records[0].key);
    EXPECT_EQ(collector_.records.back().program, collector_.records[0].program);
  }
}

TEST_F(Skeleton, NarrowStoresAreAtomicInWgsl) {
  map(collector_, {5}, {dense(first_, {5}, 1, DType::F16)}, {{}, {Operand::element(dense(second_, {5}))}});
  const std::string wgsl = print_wgsl(collector_.records[0].program, collector_.records[0].bindings);
  EXPECT_NE(wgsl.find("read_write> b0: array<atomic<u32>>"), std::string::npos);
  EXPECT_NE(wgsl.find("read> b1: array<u32>"), std::string::npos);
}

TEST_F(Skeleton, Float64IsRefusedWhereTheTargetLacksIt) {
  const View view = dense(first_, {5}, 0, DType::F64);
  EXPECT_THROW(map(collector_, {5}, {view}, {scaled, {Operand::element(view), Operand::element(view)}}),
               Unsupported);
}

TEST_F(Skeleton, ALongReductionIsSplitOverManyGroups) {
  const Dims shape = {1 << 24};
  collector_ = Collector({.features = lang::kVectors});
  reduce(collector_, {shape,
                      kAllAxes,
                      {{}, {Operand::element(dense(first_, shape))}},
                      {},
                      {},
                      {{&second_, DType::F32, 0, {0}, 0, 1}}});
  ASSERT_EQ(collector_.records.size(), 2);
  EXPECT_GT(collector_.records[0].groups, 100);
  EXPECT_EQ(collector_.records[1].groups, 1);
}

}  // namespace
}  // namespace anygpu::kernels
