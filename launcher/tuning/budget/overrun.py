"""What to hold back because the allocator has needed more than was forecast."""

FIRST_PATIENCE, MOST_PATIENCE = 4, 512


class Overrun:
    def __init__(self) -> None:
        self.bytes = 0
        # The steps with room to spare before some is used again. It doubles with each overrun,
        # so a need that returns now and then is not met unprepared each time.
        self._patience, self._calm_steps = FIRST_PATIENCE // 2, 0

    def exceeded(self, by: int) -> None:
        self.bytes += by
        self._patience, self._calm_steps = min(2 * self._patience, MOST_PATIENCE), 0

    def had_spare(self, spare: int) -> None:
        self._calm_steps = self._calm_steps + 1 if spare > 0 else 0
        if self._calm_steps >= self._patience:
            self.bytes = max(self.bytes - spare // 2, 0)
