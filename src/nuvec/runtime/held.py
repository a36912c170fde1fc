"""What stands for a collective's operation until its route is known."""

from typing import Any


class Held:
    """The engine knows nothing of it. Whoever ends or replaces it must wake the call's waiter."""

    done = complete = False
    expecting = True

    def poll(self) -> bool:
        return self.done

    def notify(self, descriptor: int, token: int) -> bool:
        return self.done

    def drop(self) -> None:
        self.done = True

    def supply(self, source: Any, target: Any) -> None: ...

    def withhold(self) -> None: ...
