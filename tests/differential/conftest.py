from tests.support.leaks import nothing_leaks

__all__ = ["nothing_leaks"]
