// Two system files that cuFile reads even in its compatibility mode. Containers and small virtual machines
// lack them, so they are made up, for this process alone. A test can take either away.
#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

struct SystemFile {
  std::string_view path_prefix;
  const char* hidden_by;  // An environment variable, so that it reaches child processes too.
  const char* text;

  bool is_hidden() const { return std::getenv(hidden_by) != nullptr; }
};

constexpr SystemFile kFiles[] = {
    {"/proc/modules", "STANDIN_NO_PROC_MODULES", "standin 0 0 - Live 0x0\n"},
    {"/run/udev/data/b", "STANDIN_NO_UDEV", "I:1\nE:ID_FS_USAGE=filesystem\nE:ID_FS_TYPE=ext4\n"},
};

const SystemFile* made_up(std::string_view path) {
  for (const SystemFile& file : kFiles) {
    if (path.substr(0, file.path_prefix.size()) == file.path_prefix) return &file;
  }
  return nullptr;
}

}  // namespace

// How cuFile opens them.
extern "C" FILE* fopen64(const char* path, const char* mode) {
  static const auto real = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  const SystemFile* file = made_up(path);
  if (!file) return real(path, mode);
  if (file->is_hidden()) return errno = ENOENT, nullptr;
  // Not fmemopen: C++ streams read from the descriptor.
  FILE* copy = std::tmpfile();
  if (copy) {
    std::fputs(file->text, copy);
    std::rewind(copy);
  }
  return copy;
}

// How offload looks for them.
extern "C" int access(const char* path, int mode) noexcept {
  static const auto real = reinterpret_cast<decltype(&access)>(dlsym(RTLD_NEXT, "access"));
  const SystemFile* file = made_up(path);
  if (!file) return real(path, mode);
  return file->is_hidden() ? (errno = ENOENT, -1) : 0;
}
