/* The line of Python that makes a call. mpi4py has let go of the GIL by then, and taking it again could hold the rank
 * up for milliseconds. But a thread's own frames stand still while it is in a call, so they are simply read. */
#include "library.h"

#include <dlfcn.h>

enum { NONE = -1, TYPE = 8, TEXT_STATE = 32, COMPACT_ASCII = 0x60 };

/* A row of the file `python`, which ../launch.py writes from probes/python/layouts.py. */
static struct {
    int minor, frame, frame_in_cframe, code, instruction, file, bytecode, ascii_data;
} at;
static const char *code_type;
static char *(*this_thread)(void);
static int (*line_at)(char *code, int offset);

void find_python(const char *runs) {
    const char *(*version)(void) = dlsym(RTLD_DEFAULT, "Py_GetVersion");
    char path[PATH_MAX];
    int minor;
    if (!version || sscanf(version(), "3.%d", &minor) != 1 || strstr(version(), "free-threading")) return;
    FILE *file = snprintf(path, sizeof path, "%s/python", runs) < PATH_MAX ? fopen(path, "re") : NULL;
    while (file && at.minor != minor &&
           fscanf(file, "%d %d %d %d %d %d %d %d", &at.minor, &at.frame, &at.frame_in_cframe, &at.code,
                  &at.instruction, &at.file, &at.bytecode, &at.ascii_data) == 8)
        continue;
    if (file) fclose(file);
    /* A build for debugging lays its objects out differently. */
    if (at.minor != minor || dlsym(RTLD_DEFAULT, "_Py_NegativeRefcount")) return;
    if ((line_at = dlsym(RTLD_DEFAULT, "PyCode_Addr2Line")) && (code_type = dlsym(RTLD_DEFAULT, "PyCode_Type")))
        this_thread = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
}

static char *field(const char *object, int offset) { return object ? *(char *const *)(object + offset) : NULL; }

/* The code that this thread runs, and how many bytes into it. From 3.14, the pointer's low bits are tags. */
static char *running_code(int64_t *offset) {
    char *frame = field(this_thread ? this_thread() : NULL, at.frame);
    if (at.frame_in_cframe != NONE) frame = field(frame, at.frame_in_cframe);
    char *code = (char *)((Word)field(frame, at.code) & ~(Word)3);
    /* The interpreter's own frames run no code. */
    if (!code || field(code, TYPE) != code_type) return NULL;
    if (at.bytecode != NONE) *offset = field(frame, at.instruction) - code - at.bytecode;
    else *offset = *(int *)(frame + at.instruction) * (at.minor == 10 ? 2 : 1);
    return *offset >= 0 && *offset < 1 << 24 ? code : NULL;
}

/* No address of the program's own has bits this high. */
const void *python_instruction(void) {
    int64_t offset;
    char *code = running_code(&offset);
    return code ? (const void *)(mix((Word)code, (Word)offset) | (Word)1 << 63) : NULL;
}

bool python_line(char file[PATH_BYTES], int *line) {
    int64_t offset;
    char *code = running_code(&offset), *name = field(code, at.file);
    if (!name || (name[TEXT_STATE] & COMPACT_ASCII) != COMPACT_ASCII) return false;
    snprintf(file, PATH_BYTES, "%s", name + at.ascii_data);
    return (*line = line_at(code, (int)offset)) > 0;
}
