"""A stand-in for DCGM's Python bindings, with dcgm_agent.py."""

from types import SimpleNamespace

DCGM_GROUP_EMPTY = DCGM_FV_FLAG_LIVE_DATA = 1
c_dcgmConnectV2Params_v2 = c_dcgmGroupEntityPair_t = SimpleNamespace


class DCGMError(Exception):
    pass


def _dcgmInit():
    pass
