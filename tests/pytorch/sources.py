"""Streams that behave as those of torchdata and Hugging Face do."""

import random


class Numbers:
    """Loading it only says where the next `iter()` starts."""

    def __init__(self, length):
        self.length, self.start, self.position, self.reads = length, 0, 0, 0

    def __iter__(self):
        self.position = self.start
        for number in range(self.start, self.length):
            self.position, self.reads = number + 1, self.reads + 1
            yield number

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class Shuffled(Numbers):
    """Its buffer is not in its state dict."""

    def __iter__(self):
        buffer, rng = [], random.Random(0)
        for number in super().__iter__():
            buffer.append(number)
            if len(buffer) == 4:
                yield buffer.pop(rng.randrange(4))
        yield from buffer


class Cursor:
    def __init__(self, position):
        self.position = position

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        return self.position - 1


class Loader:
    """Its position is in its latest iterator, which does not know it, and which loading drops."""

    def __init__(self):
        self.cursor, self.start = None, 0

    def __iter__(self):
        self.cursor = Cursor(self.start)
        return self.cursor

    def state_dict(self):
        return {"position": self.cursor.position if self.cursor else self.start}

    def load_state_dict(self, state):
        self.cursor, self.start = None, state["position"]
