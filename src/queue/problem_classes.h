#pragma once

#include "kernels/attention/attention.h"
#include "kernels/contract/contract.h"

// Which problems share a verdict. Verdicts outlast a process, so no name depends on an address.
namespace anygpu::queue {

// All sizes of a kind, such as "float16 product", share a row of tuning. Empty for what is never tuned.
std::string kind_of(const kernels::Contraction& product);
std::string kind_of(const kernels::Attention& attention, bool is_backward);

// Within a kind: the layout, and the sizes to a power of two.
std::string class_of(const kernels::Contraction& product);
std::string class_of(const kernels::Attention& attention, kernels::AttentionPass pass);

// About the multiply-adds.
int64_t terms_of(const kernels::Contraction& product);
int64_t terms_of(const kernels::Attention& attention);

}  // namespace anygpu::queue
