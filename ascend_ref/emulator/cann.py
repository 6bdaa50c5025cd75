# Exported from notebooks/devices/03_placeholder_cann.md; last synced as 72f06ede897d.
"""Placeholder CANN libraries: pretend cards with real memory and kernels that do nothing."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from ascend_ref.emulator.errors import EmulatorError
from ascend_ref.versions import PINNED

PRELUDE = r"""
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
typedef void *P;
typedef size_t Z;

int (*observer)(const char *function, Z, Z, Z, Z);  /* set from Python, or null */
int (*carrier)(const char *function, Z, Z, Z, Z, Z, Z);  /* the same, for HCCL */
int computing;
char message[2048];                                 /* why the last call failed */
#define REPORT(a, b, c, d) (observer ? observer(__func__, (Z)(a), (Z)(b), (Z)(c), (Z)(d)) : 0)
#define QUIET(name) long name(void) { return 0; }
#define REPORTED(name) int name(Z a, Z b, Z c, Z d) { return REPORT(a, b, c, d); }
#define CARRIED(name) int name(Z a, Z b, Z c, Z d, Z e, Z f) { return carrier(#name, a,b,c,d,e,f); }
#define REFUSED(name) int name(void) { return fail(100000, "The emulator has no " #name "."); }
#define HANDLE(name) P name(void) { return message; }
static int fail(int status, const char *why) { strcpy(message, why); return status; }
const char *aclGetRecentErrMsg(void) { return message; }
"""

IDENTITY = r"""
static __thread int current;
static int cards(void) {
    char *list = getenv("ASCEND_RT_VISIBLE_DEVICES");
    if (!list) return 8;
    int count = 0;
    for (long last = -1, next; *list >= '0' && *list <= '9'; last = next, count++) {
        if ((next = strtol(list, &list, 10)) <= last) return 0;
        if (next >= 8) break;
        list += *list == ',';
    }
    return count;
}
int aclrtGetDeviceCount(unsigned *count) { *count = cards(); return 0; }
int aclrtGetDevice(int *device) { *device = current; return 0; }
int aclrtSetDevice(int device) {
    return device < cards() ? (current = device, 0) : fail(107001, "There is no such card.");
}
int aclrtGetCurrentContext(P *context) { *context = message; return 0; }
const char *aclrtGetSocName(void) { return "Ascend910B3"; }
int aclrtGetDeviceInfo(int device, int what, long *cores) { *cores = 20; return 0; }
int aclGetDeviceCapability(int device, int what, long *cores) { *cores = 20; return 0; }
int aclsysGetVersionStr(char *package, char *text) { strcpy(text, CANN); return 0; }
int aclsysGetCANNVersion(int package, char *text) { strncpy(text, CANN, 512); return 0; }
Z aclGetCompileoptSize(void) { return 16; }
int aclGetCompileopt(int option, char *text) { strcpy(text, "disable"); return 0; }
"""

MEMORY = r"""
typedef struct Block { char *start; Z size; struct Block *next; } Block;
static Block *on_card, *pinned;
static Z used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Z capacity(void) { return (Z)sysconf(_SC_PHYS_PAGES) * getpagesize() / 2; }
static int reserve(Z size) {
    if (used + size > capacity()) return fail(207001, "The emulated card is out of memory.");
    __sync_fetch_and_add(&used, size);
    return 0;
}
static int allocate(Block **list, P *start, Z size) {
    *start = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (*start == MAP_FAILED) return fail(207001, "The machine is out of memory.");
    Block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (Block){*start, size, *list};
    *list = block;
    pthread_mutex_unlock(&lock);
    return 0;
}
static Z release(Block **list, P start) {
    pthread_mutex_lock(&lock);
    while (*list && (*list)->start != start) list = &(*list)->next;
    Block *block = *list;
    Z size = block ? block->size : 0;
    if (block) { *list = block->next; munmap(start, size); free(block); }
    pthread_mutex_unlock(&lock);
    return size;
}
"""

ALLOCATION = r"""
int aclrtMalloc(P *start, Z size) { return reserve(size) ?: allocate(&on_card, start, size); }
int aclrtMallocAlign32(P *start, Z size) { return aclrtMalloc(start, size); }
int aclrtFree(P start) { __sync_fetch_and_sub(&used, release(&on_card, start)); return 0; }
int aclrtMallocHost(P *start, Z size) { return allocate(&pinned, start, size ?: 1); }
int aclrtMallocHostWithCfg(P *start, Z size) { return aclrtMallocHost(start, size); }
int aclrtFreeHost(P start) { release(&pinned, start); return 0; }
int aclrtGetMemInfo(int kind, Z *left, Z *all) { *left = (*all = capacity()) - used; return 0; }
int aclrtPointerGetAttributes(char *address, int *location) {
    pthread_mutex_lock(&lock);
    Block *block = pinned;
    while (block && (Z)(address - block->start) >= block->size) block = block->next;
    pthread_mutex_unlock(&lock);
    location[1] = block ? 0 : 2;  /* pinned, or unknown to CANN */
    return 0;
}
/* Expandable segments take addresses first, and the memory behind them later. */
int aclrtReserveMemAddress(P *start, Z size) { return allocate(&on_card, start, size); }
int aclrtReleaseMemAddress(P start) { release(&on_card, start); return 0; }
int aclrtMallocPhysical(Z *handle, Z size) { return reserve(*handle = size); }
int aclrtFreePhysical(Z handle) { __sync_fetch_and_sub(&used, handle); return 0; }
"""

STREAMS = r"""
static Z handles;
static int streams;
static P capturing;
static int take_stream(void) {
    if (streams >= 2048) return fail(207008, "A card has 2,048 streams, and each graph keeps one.");
    streams++;
    return 0;
}
static int new_handle(Z *handle) { *handle = __sync_add_and_fetch(&handles, 8); return 0; }
int aclrtCreateStream(Z *stream) { return take_stream() ?: new_handle(stream); }
int aclrtCreateStreamWithConfig(Z *stream) { return aclrtCreateStream(stream); }
int aclrtCreateEventWithFlag(Z *event) { return new_handle(event); }
int aclrtCreateEventExWithFlag(Z *event) { return new_handle(event); }
int aclrtQueryEventStatus(P event, int *done) { *done = 1; return REPORT(event, 0, 0, 0); }
int aclrtQueryEventWaitStatus(P event, int *waiting) { *waiting = 0; return 0; }
int aclrtStreamQuery(P stream, int *busy) { *busy = 0; return REPORT(stream, 0, 0, 0); }
int aclrtEventElapsedTime(float *milliseconds) { *milliseconds = 0; return 0; }

int aclmdlRICaptureBegin(P stream) { return take_stream() ?: (capturing = stream, 0); }
int aclmdlRICaptureEnd(P stream, P *graph) { *graph = stream; capturing = 0; return 0; }
int aclmdlRIDestroy(void) { streams--; return 0; }
int aclmdlRICaptureTaskGrpEnd(P stream, Z *group) { return new_handle(group); }
int aclmdlRICaptureGetInfo(P stream, int *active, P *graph) {
    *active = stream && stream == capturing;
    if (graph) *graph = capturing;
    return 0;
}

int aclrtMemcpyAsync(P to, Z room, P from, Z size, int kind, P stream) {
    enum { DOWNLOAD = 2, WITHIN_CARD = 3 };
    if (!capturing && kind < WITHIN_CARD)
        kind == DOWNLOAD && !computing ? memset(to, 0, size) : memmove(to, from, size);
    return REPORT(kind, stream, 0, 0);
}
int aclrtMemcpyAsyncWithCondition(P to, Z room, P from, Z size, int kind, P stream) {
    return aclrtMemcpyAsync(to, room, from, size, kind, stream);
}
int aclrtMemcpy(P to, Z room, P from, Z size, int kind) {
    return aclrtMemcpyAsync(to, room, from, size, kind, 0);
}
"""

FORMATS = r"""
static __thread long sizes[16];  /* of the tensor that torch_npu described last */
static __thread Z rank;
static __thread int dtype;
P aclCreateTensor(long *its_sizes, Z its_rank, int its_dtype) {
    rank = its_rank < 14 ? its_rank : 14;
    memcpy(sizes, its_sizes, rank * sizeof(long));
    dtype = its_dtype;
    return message;
}
int aclnnNpuFormatCastCalculateSizeAndFormat(P tensor, int format, int unused, long **shape,
                                             Z *length, int *actual_format) {
    enum { FLOAT32 = 0, INT8 = 2, INT32 = 3, NZ = 29 };
    *shape = memcpy(malloc(sizeof sizes), sizes, sizeof sizes);
    *length = rank;
    *actual_format = format;
    if (format == NZ && rank >= 2) {  /* tiles of 16 rows by 32 bytes */
        long width = dtype == INT8 ? 32 : dtype == FLOAT32 || dtype == INT32 ? 8 : 16;
        long tiles[] = {(sizes[rank - 1] - 1) / width + 1, (sizes[rank - 2] + 15) / 16, 16, width};
        memcpy(*shape + rank - 2, tiles, sizeof tiles);
        *length += 2;
    }
    return 0;
}
"""

HANDWRITTEN = PRELUDE + IDENTITY + MEMORY + ALLOCATION + STREAMS + FORMATS

# The first pattern that matches a function's name chooses the macro that defines it.
FAMILIES = {
    r"aclnn\w+WorkspaceSize|aclnn(Init|Finalize|Reselect\w+)": "QUIET",
    r"aclnn\w+|aclopCompileAndExecute\w*|aclmdlRI(ExecuteAsync|CaptureTaskUpdate\w+)": "REPORTED",
    r"aclrt(Synchronize\w+|Memset\w*|RecordEvent|StreamWaitEvent)": "REPORTED",
    r"aclCreate(Scalar|\w+Array|\w+List)": "HANDLE",
    r"aclGetViewShape|aclrt(Ipc|Launch|MemcpyBatch)\w+|rtKernelLaunch": "REFUSED",
    r"Hccl(GetRootInfo|CommInitRootInfoConfig)": "CARRIED",
    r"Hccl(AllReduce|AllGather|ReduceScatter|Broadcast|Send|Recv)": "CARRIED",
    r"Hccl(GetRootInfo|CommInit|CreateSub|All|Reduce|Scatter|Batch|Group)\w*": "REFUSED",
    r"\w+": "QUIET",
}


def source(package: Path) -> str:
    """C that defines every CANN function named in torch_npu's libraries, linked or looked up."""
    pattern = re.compile(rb"\0((?:acl[A-Za-z]|Hccl|Msprof|rt[A-Z])\w+)(?=\0)")
    libraries = sorted(package.rglob("*.so"))
    names = {name.decode() for path in libraries for name in pattern.findall(path.read_bytes())}
    # A kernel's name may be stored only as part of the name of its workspace function.
    kernels = {re.sub(r"Get(Max)?WorkspaceSize$", "", n) for n in names if n.startswith("aclnn")}
    names |= {k + end for k in kernels for end in ("", "GetWorkspaceSize", "GetMaxWorkspaceSize")}
    names -= set(re.findall(r"(acl\w+)\(", HANDWRITTEN))
    lines = [f'#define CANN "{PINNED.cann_version}"', HANDWRITTEN]
    for name in sorted(names):
        macro = next(macro for family, macro in FAMILIES.items() if re.fullmatch(family, name))
        lines.append(f"{macro}({name})")
    return "\n".join(lines) + "\n"


# The first holds all the code. The others are empty and depend on it, so a lookup finds it.
LIBRARIES = (
    "ascendcl",
    "opapi",
    "nnopbase",
    "hccl",
    "acl_op_compiler",
    "acl_tdt_channel",
    "ge_runner",
    "graph",
)


def build_libraries(package: Path, folder: Path) -> None:
    """Compile the placeholders for the torch_npu at `package` into `folder`."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    (folder / "cann.c").write_text(source(package), encoding="utf-8")
    (folder / "empty.c").touch()
    for name in LIBRARIES:
        inputs = ["empty.c", "-Wl,--no-as-needed", "-L.", "-lascendcl"]
        if name == "ascendcl":
            inputs = ["cann.c", "-pthread"]
        output = [f"-Wl,-soname,lib{name}.so", "-o", f"lib{name}.so"]
        try:
            subprocess.run(
                [*compiler, "-shared", "-fPIC", *output, *inputs], cwd=folder, check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise EmulatorError(
                f"The emulator needs a working C compiler on first use ({error}). "
                "Install gcc or clang with the C library's headers, or name one in CC."
            ) from error
