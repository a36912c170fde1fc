"""The code that a person carries from one machine to the other, such as `7K2M-X9QD-4HTB`.

Its first group is a public label, which tells pairings apart. The other two are the secret.
"""

import re
import secrets
import unicodedata
from dataclasses import dataclass, field
from typing import Self

from nuvec.cli.arguments import UsageError
from nuvec.config import textfile

_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's, in which no two look alike
_LOOK_ALIKES = str.maketrans("OIL", "011")
_LABEL, _LENGTH = 4, 12
_FIRST_PORT, _PORTS = 49152, 16384  # the range that is assigned to no service


@dataclass(frozen=True)
class Code:
    letters: str = field(repr=False)

    @classmethod
    def new(cls) -> Self:
        return cls("".join(secrets.choice(_ALPHABET) for _ in range(_LENGTH)))

    @classmethod
    def parse(cls, text: str) -> Self:
        """In any letter case, and with any dashes or spaces."""
        typed = textfile.visible(unicodedata.normalize("NFKC", text))
        letters = re.sub(r"[-\u2010-\u2015\u2212]", "", typed).upper().translate(_LOOK_ALIKES)
        if len(letters) != _LENGTH or not set(letters) <= set(_ALPHABET):
            raise UsageError(
                f"that is not a pairing code, which has {_LENGTH} letters and digits, and no U. "
                "Run `nuvec pair` alone on the machine whose key you want, and it prints one."
            )
        return cls(letters)

    def __str__(self) -> str:
        return "-".join(re.findall("....", self.letters))

    @property
    def label(self) -> str:
        return self.letters[:_LABEL]

    @property
    def port(self) -> int:
        """It follows from the label, so that `--address` needs only a host."""
        number = 0
        for letter in self.label:
            number = number * len(_ALPHABET) + _ALPHABET.index(letter)
        return _FIRST_PORT + number % _PORTS
