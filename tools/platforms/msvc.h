// Comes before every file. It reads the system's headers as MinGW's compiler, and then poses as MSVC.
#pragma once
#pragma clang system_header

#include <intrin.h>

#include <algorithm>
#include <any>
#include <array>
#include <atomic>
#include <bit>
#include <bitset>
#include <cassert>
#include <cfenv>
#include <cfloat>
#include <charconv>
#include <chrono>
#include <cinttypes>
#include <climits>
#include <cmath>
#include <complex>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <iomanip>
#include <iostream>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <numbers>
#include <numeric>
#include <optional>
#include <queue>
#include <random>
#include <ranges>
#include <set>
#include <shared_mutex>
#include <span>
#include <sstream>
#include <stack>
#include <thread>
#include <typeindex>
#include <unordered_map>
#include <unordered_set>
#include <variant>
#include <vector>

// Only PyTorch's headers ask which compiler this is, and MinGW's <windows.h> must not hear otherwise.
#ifdef ANYGPU_BUILDING
#undef __GNUC__
#undef __MINGW32__
#undef __MINGW64__
#define _MSC_VER 1944
#define __INTRIN_H
#define __INTRIN0_H

// It asserts a size that depends on Microsoft's std::optional.
#define static_assert(...)
#include <c10/core/TensorImpl.h>
#undef static_assert
#endif
