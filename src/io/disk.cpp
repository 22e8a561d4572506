#include "disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <random>

#include "../tensor/program/recorder.h"

namespace mantissa::detail {

namespace fs = std::filesystem;

namespace {
constexpr std::uint64_t largest_transfer = 1 << 30;  // some systems refuse 2 GiB at once
}

File::File(const char* op, std::string path) : op_(op), path_(std::move(path)) {
  refuse_in_recording(op, "reading or writing a file", "do that outside the function");
  if (path_.empty() || path_.find('\0') != std::string::npos) fail(op, "the path is empty, or has a null character");
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

void File::check(bool succeeded, const char* action) const {
  if (!succeeded) refuse("cannot ", action, " it: ", std::generic_category().message(errno));
}

InputFile::InputFile(const char* op, std::string path) : File(op, std::move(path)) {
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe must not block the opening
  struct stat status {};
  check(descriptor_ >= 0 && fstat(descriptor_, &status) == 0, "open");
  if (!S_ISREG(status.st_mode))
    refuse(S_ISDIR(status.st_mode) ? "it is a folder: name a file in it" : "it is not a regular file");
  size_ = status.st_size;
}

void InputFile::read(std::uint64_t offset, void* to, std::uint64_t bytes) const {
  for (std::uint64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(to) + done, std::min(bytes - done, largest_transfer),
                                static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    check(count >= 0, "read");
    if (count == 0) refuse("it was cut short while it was being read");
    done += count;
  }
}

std::string InputFile::text_at(std::uint64_t offset, std::uint64_t bytes) const {
  std::string result(std::min(bytes, size_ - std::min(size_, offset)), '\0');
  read(offset, result.data(), result.size());
  return result;
}

OutputFile::OutputFile(const char* op, std::string path) : File(op, std::move(path)) {
  fs::path target = path_;
  std::error_code ignored;
  for (int hops = 0; hops < 40 && fs::is_symlink(target, ignored); ++hops)
    target = target.parent_path() / fs::read_symlink(target, ignored);
  target_ = target;
  folder_ = target.has_parent_path() ? target.parent_path() : ".";
  temporary_ = text(folder_, "/.mantissa-", getpid(), "-", std::random_device()(), ".tmp");

  struct stat old {};
  const bool exists = stat(target_.c_str(), &old) == 0;
  check(exists || errno == ENOENT, "write");
  if (exists && !S_ISREG(old.st_mode)) refuse("it is not a regular file");
  check(!exists || access(target_.c_str(), W_OK) == 0, "write");

#ifdef O_TMPFILE  // a file with no name yet leaves nothing behind even if the process is killed
  if (access("/proc/self/fd", X_OK) == 0) descriptor_ = open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
#endif
  if (descriptor_ < 0) {
    descriptor_ = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    check(descriptor_ >= 0, "write");
    has_name_ = true;
  }
  if (exists) fchmod(descriptor_, old.st_mode & 0777);  // which fails only where files have no permissions
}

OutputFile::~OutputFile() {
  if (has_name_) unlink(temporary_.c_str());
}

void OutputFile::write(const void* from, std::uint64_t bytes) {
  for (std::uint64_t done = 0; done < bytes;) {
    const ssize_t count =
        ::write(descriptor_, static_cast<const char*>(from) + done, std::min(bytes - done, largest_transfer));
    if (count < 0 && errno == EINTR) continue;
    check(count > 0, "write");
    done += count;
  }
}

// The data must be on the disk before the name points to it, and the name is only durable once its folder is.
void OutputFile::commit() {
  check(fsync(descriptor_) == 0, "write");
#ifdef F_FULLFSYNC
  fcntl(descriptor_, F_FULLFSYNC);  // on macOS fsync stops at the drive's cache; not every file system has this
#endif
  if (!has_name_) {
    const std::string self = text("/proc/self/fd/", descriptor_);
    check(linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0, "write");
    has_name_ = true;
  }
  check(rename(temporary_.c_str(), target_.c_str()) == 0, "replace");
  has_name_ = false;
  close(descriptor_);
  descriptor_ = open(folder_.c_str(), O_RDONLY | O_CLOEXEC);
  check(descriptor_ < 0 || fsync(descriptor_) == 0 || errno == EINVAL, "flush the folder of");
}

}  // namespace mantissa::detail
