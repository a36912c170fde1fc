from tests.support.checked_ports import ports

__all__ = ["ports"]
