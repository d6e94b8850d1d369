cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.bookings cimport Bookings
from fallow.replay.engine.slurm.hardware cimport Hardware
from fallow.replay.engine.slurm.occupancy cimport Occupancy
from fallow.replay.engine.slurm.availability cimport Availability
from fallow.replay.engine.slurm.planner cimport ReservationPlanner
from fallow.replay.engine.slurm.free_nodes cimport FreeNodes
from fallow.replay.engine.slurm.selection cimport Selector


@cython.final
cdef class Nodes(Hardware):
    cdef readonly Occupancy occupancy
    cdef Bookings bookings
    cdef Selector selector
    cdef Heap heap
    cdef ReservationPlanner planner
    cdef const uint8_t[:, ::1] members
    cdef Availability availability
    cdef FreeNodes free_nodes
    cdef bint free_nodes_listed
    cdef int64_t pass_number
    cdef bint any_closed
    cdef int64_t[::1] closed_in
    cdef int64_t freeings
    cdef int64_t[::1] refused_after

    cdef void _freed(self) noexcept nogil
    cdef void _list_free_nodes(self) noexcept nogil
    cdef void _seat(self, int job) noexcept nogil
