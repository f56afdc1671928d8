#include "lang/target.h"

namespace anygpu::lang {

namespace {

std::map<std::string, uint32_t> features_by_name() {
  return {{"int64", kInt64},
          {"float64", kFloat64},
          {"storage8", kStorage8},
          {"storage16", kStorage16},
          {"float16", kFloat16},
          {"bfloat16", kBfloat16},
          {"subgroups", kSubgroups},
          {"float_atomics", kFloatAtomics},
          {"fma", kFma},
          {"vectors", kVectors},
          {"matrix_elements", kMatrixElements},
          {"matrix_layout", kMatrixLayout},
          {"matrix_subnormals", kMatrixSubnormals},
          {"bfloat_matrices", kBfloatMatrices},
          {"dots", kDots},
          {"matrices", kHalfMatrices | kBfloatMatrices}};
}

}  // namespace

std::vector<std::string> feature_names(uint32_t features) {
  std::vector<std::string> names;
  for (const auto& [name, bits] : features_by_name()) {
    if ((features & bits) != 0) names.push_back(name);
  }
  return names;
}

uint32_t parse_features(std::string_view names) {
  const std::map<std::string, uint32_t> known = features_by_name();
  uint32_t features = 0;
  std::istringstream list{std::string(names)};
  for (std::string name; std::getline(list >> std::ws, name, ',');) {
    name.erase(name.find_last_not_of(' ') + 1);
    if (name.empty()) continue;
    if (!known.contains(name)) {
      std::string message = "ANYGPU_DISABLE names an unknown feature '" + name + "'; the features are:";
      for (const auto& entry : known) message += " " + entry.first;
      throw std::invalid_argument(message);
    }
    features |= known.at(name);
  }
  return features;
}

}  // namespace anygpu::lang
