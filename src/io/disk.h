// Files as bytes. Every error names the op and the path.
#pragma once

#include <cstdint>

#include "../tensor/message.h"

namespace mantissa::detail {

class File {
 public:
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    fail(op_, path_, ": ", why...);
  }

 protected:
  File(const char* op, std::string path);
  ~File();
  /// Fails with the system's reason, unless `succeeded`.
  void check(bool succeeded, const char* action) const;

  const char* op_;
  std::string path_;
  int descriptor_ = -1;
};

class InputFile : public File {
 public:
  InputFile(const char* op, std::string path);

  std::uint64_t size() const { return size_; }
  void read(std::uint64_t offset, void* to, std::uint64_t bytes) const;
  /// Up to `bytes` from `offset` on.
  std::string text_at(std::uint64_t offset, std::uint64_t bytes) const;

 private:
  std::uint64_t size_ = 0;
};

/// Takes the place of `path` at `commit`, and not before. Without that, it leaves nothing behind.
class OutputFile : public File {
 public:
  OutputFile(const char* op, std::string path);
  ~OutputFile();

  void write(const void* from, std::uint64_t bytes);
  void commit();

 private:
  std::string target_;  // `path`, after any symbolic links
  std::string folder_;
  std::string temporary_;
  bool has_name_ = false;
};

}  // namespace mantissa::detail
