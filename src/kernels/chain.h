#pragma once

#include "kernels/expression.h"

namespace anygpu::kernels {

// The operator call that work stems from, for profiles.
struct Caller {
  const char* name = nullptr;
  uint64_t event = 0;  // its number in PyTorch's profiler
};

// A map that has not run yet. Its shape is that of the chain that holds it.
struct Link {
  Views outputs;
  Expression expression;
  Caller caller;
  bool is_handed_a_sum = false;  // it finishes a contraction
};

// Whether two views over one shape name the same bytes at every place.
bool same_places(const View& a, const View& b);

// Several maps over one shape, as one expression. A link that reads what an earlier one wrote gets the value
// directly, rounded as memory would round it. The caller must rule out any other overlap between links.
class Chain final : public Composite {
 public:
  // Nothing is stored in a view that `is_needed` turns down. With `last`, the results are that expression's.
  Chain(std::span<const Link> links, const std::function<bool(const View&)>& is_needed,
        const Expression* last = nullptr);
  Chain(const Chain&) = delete;

  // Leaves only `last`, for a place where the walked operands have no values. The operands stay as they are.
  void skip_links();

  // It refers to this chain.
  const Expression& expression() const { return expression_; }
  const Views& outputs() const { return outputs_; }
  // The same for all chains that do the same arithmetic.
  const Signature& signature() const { return signature_; }

  Values call(const Arguments& arguments) const override;
  void identify(Signature& signature) const override;
  size_t length() const override { return steps_.size(); }

 private:
  // An operand of the whole, or a result of an earlier step.
  struct Source {
    bool is_result = false;
    uint8_t index = 0;
    DType stored = DType::U32, as = DType::U32;
  };
  struct Step {
    const Function* function = nullptr;
    SmallVector<Source, 4> sources;
    SmallVector<DType, 2> results;
    bool is_handed = false;
  };

  void add_step(const Expression& expression, const Views& outputs, bool is_handed);
  Source source_of(const Operand& operand);

  SmallVector<Step, 8> steps_;
  SmallVector<const View*, 16> results_;
  SmallVector<uint32_t, 4> stored_;
  Signature signature_{"chain"};
  Expression expression_;
  Views outputs_;
  bool skips_links_ = false;
};

}  // namespace anygpu::kernels
