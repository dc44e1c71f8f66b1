"""The minting process. It answers each line with "ok ANSWER" or "error WHY", until stdin ends."""

import os
import sys

from meshgate._errors import IdLibraryError
from meshgate._id_libraries import load_library


def main(id_kind: str, path: str) -> None:
    # The library logs to stdout.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for question in sys.stdin:
        try:
            library = load_library(id_kind, path or None)
            answer = library.version if question == "version\n" else library.mint().hex()
            print("ok", answer, file=answers)
        except IdLibraryError as error:
            print("error", *str(error).split(), file=answers)
    os._exit(0)  # The library's listener threads would hold up a normal exit.


if __name__ == "__main__":
    main(*sys.argv[1:])
