#include "python/tensor_checksum.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <random>
#include <vector>

#include "io/checksum.h"
#include "python/tensor_description.h"

namespace py = pybind11;

namespace offload {
namespace {

// Reading all of such a tensor takes little longer than picking values from it.
constexpr size_t kSmallBytes = 64 << 10;
constexpr size_t kSampledValues = 31;
constexpr size_t kLargestStorage = size_t(1) << 44;

// Getting the GIL back from a data loader's thread takes far longer than a short checksum does.
class GilReleasedIfLong {
 public:
  explicit GilReleasedIfLong(size_t bytes) {
    if (bytes > 256 << 10) released_.emplace();
  }

 private:
  std::optional<py::gil_scoped_release> released_;
};

// Where a tensor's values lie: in runs of adjacent bytes, which repeat along the outer dimensions.
class Values {
 public:
  explicit Values(const dlpack::Tensor& tensor)
      : start_(static_cast<const std::byte*>(tensor.data) + tensor.byte_offset),
        value_bytes_(tensor.bits * tensor.lanes / 8),
        run_bytes_(value_bytes_),
        are_bytes_(tensor.bits <= 8 && tensor.type_code != dlpack::kBool) {
    for (int index = tensor.dimensions - 1; index >= 0; --index) {
      const Dimension dimension{tensor.strides[index] * value_bytes_, size_t(tensor.shape[index])};
      if (dimension.length == 0) runs_ = 0;
      if (dimension.length > 1 && dimension.stride > 0 && !extend_run(dimension)) outer_.push_back(dimension);
    }
    std::sort(outer_.begin(), outer_.end(), [](auto left, auto right) { return left.stride < right.stride; });
    while (!outer_.empty() && extend_run(outer_.front())) outer_.erase(outer_.begin());
    for (const Dimension& dimension : outer_) runs_ *= dimension.length;
  }

  size_t nbytes() const { return runs_ * run_bytes_; }
  bool are_bytes() const { return are_bytes_; }

  bool operator==(const Values& other) const {
    if (runs_ != other.runs_ || run_bytes_ != other.run_bytes_) return false;
    for (size_t run = 0; run < runs_; ++run) {
      if (std::memcmp(start_of(run), other.start_of(run), run_bytes_) != 0) return false;
    }
    return true;
  }

  uint32_t checksum() const {
    uint32_t crc = 0;
    for (size_t run = 0; run < runs_; ++run) crc = extend_crc32c(crc, start_of(run), run_bytes_);
    return crc;
  }

  // One value from each of equal stretches. At equal distances they might all fall in a few columns.
  uint32_t checksum_of_sample() const {
    const size_t stretch = nbytes() / value_bytes_ / kSampledValues;
    std::minstd_rand scatter;  // The same numbers every time.
    uint32_t crc = 0;
    for (size_t taken = 0; taken < kSampledValues; ++taken) {
      const size_t place = (taken * stretch + scatter() % stretch) * value_bytes_;
      crc = extend_crc32c(crc, start_of(place / run_bytes_) + place % run_bytes_, value_bytes_);
    }
    return crc;
  }

 private:
  struct Dimension {
    size_t stride, length;  // The stride is in bytes.
  };

  bool extend_run(const Dimension& dimension) {
    if (dimension.stride != run_bytes_) return false;
    run_bytes_ *= dimension.length;
    return true;
  }

  const std::byte* start_of(size_t run) const {
    const std::byte* start = start_;
    for (const Dimension& dimension : outer_) {
      start += run % dimension.length * dimension.stride;
      run /= dimension.length;
    }
    return start;
  }

  const std::byte* start_;
  size_t value_bytes_, run_bytes_, runs_ = 1;
  bool are_bytes_;
  std::vector<Dimension> outer_;
};

// A freed storage's address is null, but a view of it still adds its offset.
bool is_freed(py::handle tensor, const dlpack::Tensor& described) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(described.data);
  if (address >= kLargestStorage) return false;
  return address == 0 || address == tensor.attr("storage_offset")().cast<size_t>() * described.bits / 8;
}

std::optional<Values> values_of(py::handle tensor) {
  const std::optional<dlpack::Tensor> described = describe(tensor);
  if (!described || described->device_type != dlpack::kCpu || is_freed(tensor, *described))
    return std::nullopt;
  return Values(*described);
}

uint32_t checksum_of(const Values& values, bool in_full) {
  if (!in_full && values.nbytes() > kSmallBytes) return values.checksum_of_sample();
  GilReleasedIfLong released(values.nbytes());
  return values.checksum();
}

}  // namespace

uint32_t checksum_at(uintptr_t address, size_t length) {
  GilReleasedIfLong released(length);
  return crc32c(reinterpret_cast<std::byte*>(address), length);
}

py::list add_checksums(const py::dict& checksums, const py::list& keyed_tensors, bool in_full) {
  py::list left_out;
  for (py::handle item : keyed_tensors) {
    const auto pair = item.cast<py::tuple>();
    const std::optional<Values> values = values_of(pair[1]);
    if (values && values->nbytes() > 0 && !values->are_bytes()) {
      checksums[pair[0]] = checksum_of(*values, in_full);
    } else {
      left_out.append(pair);
    }
  }
  return left_out;
}

bool have_same_bytes(py::handle first, py::handle second) {
  const std::optional<Values> left = values_of(first), right = values_of(second);
  if (!left || !right) throw py::value_error("only strided tensors on the CPU can be compared");
  return *left == *right;
}

}  // namespace offload
