cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint64_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.occupancy cimport Occupancy

cdef extern from *:
    int lowest_bit "__builtin_ctzll"(uint64_t) noexcept nogil
    int bit_count "__builtin_popcountll"(uint64_t) noexcept nogil

cdef enum:
    MOST_LEVELS = 32
    NODE_BITS = 21


@cython.final
cdef class Candidates:
    cdef Layout layout
    cdef Occupancy occupancy
    cdef int words
    cdef int count
    cdef uint64_t[::1] bits
    cdef int32_t[::1] nodes
    cdef uint64_t[::1] up
    cdef const int32_t[::1] group
    cdef const uint64_t[:, ::1] capable
    cdef const int64_t[:, ::1] levels
    cdef const uint8_t[:, ::1] level
    cdef uint8_t[:, ::1] reached
    cdef uint64_t[:, :, ::1] at_least

    @cython.locals(bit=uint64_t, reached=int)
    cdef void update(self, int node) noexcept nogil
    cdef void begin(self, int shape) noexcept nogil
    cdef void keep_roomy(self, int shape) noexcept nogil
    cdef void drop(self, const uint64_t *others) noexcept nogil
    @cython.locals(total=int)
    cdef int size(self) noexcept nogil
    @cython.locals(word=uint64_t, found=int, fits=bint)
    cdef int list_fitting(self, int shape, int most) noexcept nogil
