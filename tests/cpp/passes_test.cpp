#include "lang/passes/passes.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "lang/buffer.h"
#include "lang/control.h"
#include "lang/printers.h"
#include "lang/trace.h"

namespace anygpu::lang {
namespace {

constexpr Buffer kWords = {0, DType::U32}, kFloats = {0, DType::F32};

Program traced(const std::function<void()>& body) { return trace({.features = kInt64}, 1, 4, body); }
int64_t count(const Program& program, Op op) { return std::ranges::count(program.nodes, op, &Node::op); }

// The statements, without the heading.
std::string text_of(const Program& program) {
  const std::string text = print_text(program);
  return text.substr(text.find('\n', text.rfind("//")) + 1);
}

std::string folded(const std::function<Value()>& number) {
  return text_of(optimized(traced([&] { kWords.store(0, convert(number(), Type::U32)); })));
}

TEST(Passes, ConstantsFoldAsIntegersOfTheirType) {
  const auto stored = [](uint32_t word) { return "b0<4>[0u] = " + std::to_string(word) + "u;\n"; };
  const auto i32 = [](int number) { return constant(Type::I32, number); };
  EXPECT_EQ(folded([] { return u32(3) - 5; }), stored(UINT32_MAX - 1));
  EXPECT_EQ(folded([&] { return i32(-16) >> 2; }), stored(-4));
  EXPECT_EQ(folded([] { return u32(-16) >> 2; }), stored(UINT32_MAX / 4 - 3));
  EXPECT_EQ(folded([&] { return i32(-7) / 2; }), stored(-3));
  EXPECT_EQ(folded([&] { return min(i32(-7), 2); }), stored(-7));
  EXPECT_EQ(folded([] { return min(u32(-7), 2); }), stored(2));
  EXPECT_EQ(folded([] { return mul_high(u32(1U << 31), 6); }), stored(3));
  EXPECT_EQ(folded([] { return high(constant(Type::I64, -1) << 36); }), stored(-16));
  EXPECT_EQ(folded([&] { return !(i32(-1) < 0); }), stored(0));
  EXPECT_EQ(folded([] { return (thread_id() * 1 + 0) & UINT32_MAX; }), "b0<4>[0u] = thread;\n");
}

TEST(Passes, FloatArithmeticIsLeftToTheGpu) {
  const Program program =
      optimized(traced([] { kFloats.store(0, kFloats.load(0) * 0 + (constant(Type::F32, 1) + 2)); }));
  EXPECT_EQ(count(program, Op::Mul), 1);
  EXPECT_EQ(count(program, Op::Add), 2);
}

TEST(Passes, AValueIsSharedOnlyWhereItIsInScope) {
  const auto product = [] { return thread_id() * parameter(2); };
  const auto branches = [&] {
    when(thread_id() < 3, [&] { kWords.store(0, product()); }, [&] { kWords.store(1, product()); });
  };
  EXPECT_EQ(count(optimized(traced(branches)), Op::Mul), 2);
  EXPECT_EQ(count(optimized(traced([&] { kWords.store(2, product()), branches(); })), Op::Mul), 1);
}

TEST(Passes, MemoryIsReadAgainAfterAStore) {
  const Program program = optimized(traced([] {
    for (int i = 0; i < 2; ++i) kWords.store(0, kWords.load(0) + 1);
  }));
  EXPECT_EQ(count(program, Op::Load), 2);
}

TEST(Passes, ALoopKeepsWhatItsNextTripReadsAndNothingElse) {
  const Program program = optimized(traced([] {
    Variable needed(u32(1)), unneeded(u32(1));
    loop(parameter(2), [&](Value i) {
      kWords.store(i, needed);
      needed = needed * 3;
      unneeded = unneeded ^ kWords.load(i);
    });
  }));
  EXPECT_EQ(program.variables.size(), 2);
  EXPECT_EQ(count(program, Op::Mul), 1);
  EXPECT_EQ(count(program, Op::Load), 0);
}

TEST(Passes, TextReadsAVariableBeforeItChanges) {
  const Program program = traced([] {
    Variable a(parameter(2)), b(parameter(3));
    const Value old = a;
    a = Value(b);
    b = old;
  });
  EXPECT_TRUE(text_of(program).ends_with("let v0 = r0;\nr0 = r1;\nr1 = v0;\n")) << text_of(program);
}

TEST(Passes, FastMathUndoesACompensatedSumUnlessItIsHidden) {
  const Program program = optimized(traced([] {
    const Value large = kFloats.load(0), small = kFloats.load(1);
    kFloats.store(2, (large + small) - large);
  }));
  EXPECT_EQ(count(optimized(assume_fast_math(program)), Op::Sub), 0);
  EXPECT_EQ(count(optimized(assume_fast_math(hide_floats(program))), Op::Sub), 1);
}

TEST(Passes, AnFmaIsHiddenAsATermButNotInAProductsSum) {
  const auto hidden_in = [](Value (*function)(Value, Value)) {
    const Program program = traced([&] { kFloats.store(2, function(kFloats.load(0), kFloats.load(1))); });
    return count(hide_floats(optimized(program)), Op::Opaque);
  };
  EXPECT_EQ(hidden_in([](Value n, Value x) { return fma(n, -1e-4, fma(n, -1.5, x)); }), 1);
  EXPECT_EQ(hidden_in([](Value n, Value x) { return fma(n, -1.5, x) + n; }), 2);
  EXPECT_EQ(hidden_in([](Value a, Value b) { return fma(a, b, fma(b, b, a)); }), 0);
}

}  // namespace
}  // namespace anygpu::lang
