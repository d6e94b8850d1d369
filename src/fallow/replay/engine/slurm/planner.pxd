cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint8_t

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.slurm.bookings cimport Bookings
from fallow.replay.engine.slurm.hardware cimport BOOKED, HOPELESS, MISSED
from fallow.replay.engine.slurm.occupancy cimport Occupancy
from fallow.replay.engine.slurm.availability cimport Availability
from fallow.replay.engine.slurm.selection cimport Selector

cdef enum:
    FIRST_BATCH_S = 30


@cython.final
cdef class ReservationPlanner:
    cdef Occupancy occupancy
    cdef Availability availability
    cdef Selector selector
    cdef Bookings bookings
    cdef Heap heap
    cdef bint modern
    cdef bint busy_first
    cdef int64_t batch_step
    cdef int64_t resolution
    cdef int64_t window
    cdef int64_t now
    cdef int64_t window_end
    cdef int64_t stands_until
    cdef int row
    cdef int shape
    cdef int width
    cdef int64_t[::1] offers
    cdef uint8_t[::1] unbooked

    cdef void begin(self, int64_t now, int64_t window_end) noexcept nogil
    @cython.locals(clash=bint)
    cdef int book(self, int shape, int64_t length) noexcept nogil
    cdef inline bint _in_window(self, int64_t moment) noexcept nogil
    cdef inline void _note(self, int64_t time) noexcept nogil
    cdef inline int64_t _widest(self) noexcept nogil
    cdef int64_t _earliest(self, int64_t length) noexcept nogil
    @cython.locals(freed=int64_t)
    cdef int64_t _next_try(self, int64_t since, int64_t length) noexcept nogil
    @cython.locals(gone=int64_t, moment=int64_t)
    cdef int64_t _will_run(self, int64_t since, int64_t until, int64_t length) noexcept nogil
    @cython.locals(base=int64_t, batch=int64_t, last=int64_t)
    cdef int64_t _end_of_batch(self, int64_t gone, int64_t needed, int64_t until, int64_t since, int64_t length) noexcept nogil
    cdef inline bint _is_on_unbooked(self, int job, int64_t since, int64_t length) noexcept nogil
    @cython.locals(picked=int)
    cdef void _choose_busy(self) noexcept nogil
