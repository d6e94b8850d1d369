/* Proving that a loop does nothing but test, as in `while (!done) MPI_Test(&request, &done, status)`.
 *
 * No clock can show that: a few nanoseconds between two tests may be the program's real work. So this follows the
 * machine code from where the failed test returns. The loop is bare if it comes back to the same call with the same
 * arguments, with memory and registers unchanged, and if nothing but the test's flag can end it. Any instruction that
 * is not known here means no. */
#include "library.h"

#ifdef __x86_64__
#include <unwind.h>

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, REGISTERS = 16, MOST_INSTRUCTIONS = 48, FRAME_BYTES = 4096 };
static const int ARGUMENTS[] = {RDI, RSI, RDX, RCX, 8, 9};
/* The registers that a call preserves, as instructions number them and as the unwinder does. */
static const int KEPT[][2] = {{RBX, 3}, {RBP, 6}, {12, 12}, {13, 13}, {14, 14}, {15, 15}};
#define EACH_KEPT(nth) for (size_t nth = 0; nth < sizeof KEPT / sizeof *KEPT; nth++)

/* A value is foreign if it comes from memory other than the flag, which another thread could change. */
typedef struct {
    Word bits;
    bool is_known, is_foreign;
} Value;

typedef struct {
    const uint8_t *next;
    const void *flag;
    Value registers[REGISTERS], compared;
} Machine;

/* An instruction's two operands: a register, and either another or an address. */
typedef struct {
    Value *reg, *other, address;
    int extension;
    size_t bytes;
} Operands;

static Value known(Word bits) { return (Value){bits, true, false}; }

static Value from_both(Value a, Value b, Word bits) {
    return (Value){bits, a.is_known && b.is_known, a.is_foreign || b.is_foreign};
}

static Value cut_to(Value value, size_t bytes) {
    return from_both(value, value, bytes == 8 ? value.bits : (uint32_t)value.bits);
}

static Word immediate(Machine *machine, int bytes) {
    int32_t value = (int8_t)*machine->next;
    if (bytes == 4) memcpy(&value, machine->next, 4);
    machine->next += bytes;
    return (Word)(int64_t)value;
}

/* `trailing` bytes of the instruction follow the operands. An address that has an index stays unknown. */
static Operands operands(Machine *machine, int rex, int trailing) {
    int byte = *machine->next++, mode = byte >> 6, base = byte & 7;
    Operands of = {.extension = byte >> 3 & 7, .bytes = rex & 8 ? 8 : 4};
    of.reg = &machine->registers[of.extension | (rex & 4) << 1];
    bool is_relative = !mode && base == RBP, is_plain = true;
    if (mode != 3 && base == RSP) is_plain = *machine->next++ == 0x24 && !(rex & 2);
    Value *named = &machine->registers[base | (rex & 1) << 3];
    if (mode == 3) return of.other = named, of;
    Word offset = mode == 1 ? immediate(machine, 1) : mode == 2 || is_relative ? immediate(machine, 4) : 0;
    of.address = is_relative ? known((Word)machine->next + (Word)trailing) : *named;
    of.address.bits += offset, of.address.is_known &= is_plain;
    return of;
}

/* The program is about to read the same address, so it is safe to. */
static Value load(const Machine *machine, const Operands *of) {
    if (of->other) return cut_to(*of->other, of->bytes);
    Value value = {.is_known = of->address.is_known, .is_foreign = (void *)of->address.bits != machine->flag};
    if (value.is_known) memcpy(&value.bits, (void *)of->address.bits, of->bytes);
    return value;
}

/* Only the caller's own variables may be written, and only with the values that they have. */
static bool store(const Machine *machine, const Operands *of, Value value) {
    value = cut_to(value, of->bytes);
    if (of->other) return *of->other = value, true;
    if (of->address.bits - machine->registers[RSP].bits > FRAME_BYTES) return false;
    Value old = load(machine, of);
    return value.is_known && old.is_known && !value.is_foreign && old.bits == value.bits;
}

static bool compare(Machine *machine, const Operands *of, Value with, bool is_test) {
    Value value = load(machine, of);
    Word result = is_test ? value.bits & with.bits : value.bits - with.bits;
    machine->compared = cut_to(from_both(value, with, result), of->bytes);
    return value.is_known;
}

static bool branch(Machine *machine, int bytes, bool if_equal) {
    Word distance = immediate(machine, bytes);
    if (!machine->compared.bits == if_equal) machine->next += (int64_t)distance;
    return machine->compared.is_known && !machine->compared.is_foreign;
}

/* Follows one instruction. False if it is a call, is not known, or may make the next round differ from this one. */
static bool step(Machine *machine) {
    while (*machine->next == 0x66 && (machine->next[1] == 0x66 || machine->next[1] == 0x2e)) machine->next++;
    bool is_padded = *machine->next == 0x66 || *machine->next == 0x2e || *machine->next == 0xf3;
    machine->next += is_padded;
    int rex = (*machine->next & 0xf0) == 0x40 ? *machine->next++ : 0, code = *machine->next++;
    if (code == 0x0f) code = 0x0f00 | *machine->next++;
    /* Padding and `pause`. Before any other instruction, such a prefix changes what it means. */
    if (code == 0x90) return !rex;
    if (code == 0x0f1f) return operands(machine, rex, 0), true;
    if (is_padded) return false;
    if (code >= 0xb8 && code <= 0xbf && !(rex & 8))
        return machine->registers[(code & 7) | (rex & 1) << 3] = known((uint32_t)immediate(machine, 4)), true;
    if (code == 0x74 || code == 0x75) return branch(machine, 1, code == 0x74);
    if (code == 0x0f84 || code == 0x0f85) return branch(machine, 4, code == 0x0f84);
    if (code == 0xeb || code == 0xe9) {
        Word distance = immediate(machine, code == 0xeb ? 1 : 4);
        return machine->next += (int64_t)distance, true;
    }
    if (code > 0xff || !code || !strchr("\x31\x39\x3b\x83\x85\x89\x8b\x8d\xc7", code)) return false;
    Operands of = operands(machine, rex, code == 0x83 ? 1 : code == 0xc7 ? 4 : 0);
    switch (code) {
    case 0x31: return of.other == of.reg && (*of.reg = machine->compared = known(0), true);
    case 0x39: case 0x3b: return compare(machine, &of, *of.reg, false);
    case 0x85: return compare(machine, &of, *of.reg, true);
    case 0x83: {
        Value with = known(immediate(machine, 1)), value = load(machine, &of);
        if (of.extension == 7) return compare(machine, &of, with, false);
        /* Fortran's `.not.` is an exclusive or. */
        machine->compared = cut_to(from_both(value, with, value.bits ^ with.bits), of.bytes);
        return of.extension == 6 && store(machine, &of, machine->compared);
    }
    case 0x89: return store(machine, &of, *of.reg);
    case 0x8b: return (*of.reg = load(machine, &of)).is_known;
    case 0x8d: return (*of.reg = cut_to(of.address, of.bytes)).is_known;
    default: return !of.extension && store(machine, &of, known(immediate(machine, 4)));
    }
}

static _Unwind_Reason_Code find_frame(struct _Unwind_Context *frame, void *data) {
    Machine *machine = data;
    if (_Unwind_GetIP(frame) != (Word)machine->next) return _URC_NO_REASON;
    EACH_KEPT(nth) machine->registers[KEPT[nth][0]] = known(_Unwind_GetGR(frame, KEPT[nth][1]));
    machine->registers[RSP] = known(_Unwind_GetCFA(frame));
    return _URC_NORMAL_STOP;
}

/* Where a call or jump through the table of addresses leads. `end` is the end of its instruction. */
static const uint8_t *through_table(const uint8_t *end) {
    int32_t distance;
    memcpy(&distance, end - 4, 4);
    return *(const uint8_t *const *)(end + distance);
}

/* Whether the instruction from `at` to `end` calls this library. A function between the two could do anything. */
static bool calls_us(const uint8_t *at, const uint8_t *end) {
    if (at + 6 == end && at[0] == 0xff && at[1] == 0x15) return is_ours(through_table(end));
    if (at + 5 != end || at[0] != 0xe8) return false;
    const uint8_t *stub = end + (int64_t)immediate(&(Machine){.next = at + 1}, 4);
    if (!memcmp(stub, "\xf3\x0f\x1e\xfa", 4)) stub += 4;
    stub += *stub == 0xf2;
    return stub[0] == 0xff && stub[1] == 0x25 && is_ours(through_table(stub + 6));
}

bool is_bare_loop(const Visit *visit) {
    /* A line of Python has no address, nor has the site that takes all calls once the table is full. */
    const uint8_t *return_address = visit->site->address;
    if ((intptr_t)return_address <= 0) return false;
    Machine machine = {.next = return_address, .flag = (void *)visit->given[visit->call->flag - 1]};
    machine.registers[RAX] = known(MPI_SUCCESS);
    _Unwind_Backtrace(find_frame, &machine);
    if (!machine.registers[RSP].is_known) return false;
    Machine first = machine;
    for (int count = 0; !calls_us(machine.next, return_address); count++)
        if (count == MOST_INSTRUCTIONS || !step(&machine)) return false;
    bool is_same = machine.registers[RSP].bits == first.registers[RSP].bits;
    EACH_KEPT(nth) {
        Value value = machine.registers[KEPT[nth][0]];
        is_same &= value.is_known && !value.is_foreign && value.bits == first.registers[KEPT[nth][0]].bits;
    }
    /* A register that the loop does not set holds no argument. */
    for (int nth = 0; nth < 6; nth++) {
        Value value = machine.registers[ARGUMENTS[nth]];
        is_same &= !value.is_known || (!value.is_foreign && value.bits == visit->given[nth]);
    }
    return is_same;
}
#else
bool is_bare_loop(const Visit *visit) { return (void)visit, false; }
#endif
