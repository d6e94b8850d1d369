cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint64_t

from fallow.replay.engine.slurm.candidates cimport Candidates


@cython.final
cdef class Reservations:
    cdef int count
    cdef int64_t now
    cdef int64_t next_end
    cdef int32_t[::1] coming
    cdef const int64_t[::1] known
    cdef const int64_t[::1] begin
    cdef const int64_t[::1] end
    cdef const uint64_t[:, ::1] nodes
    cdef const uint8_t[:, ::1] keeps_out
    cdef const int32_t[::1] reservation

    @cython.locals(kept=int)
    cdef void move_to(self, int64_t now) noexcept nogil
    @cython.locals(freed=int64_t, taken=uint64_t)
    cdef int64_t keep_out(self, Candidates candidates, int shape, int64_t since, int64_t limit) noexcept nogil
