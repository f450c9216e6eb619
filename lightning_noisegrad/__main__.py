"""Compare the runs of a sweep: `python -m lightning_noisegrad compare lightning_logs`."""

import argparse

from lightning_noisegrad import SetupError, compare
from lightning_noisegrad.reporting.console import print_message


def main() -> None:
    """Print the comparison of the directories on the command line. Exit with status 1 on an error."""
    parser = argparse.ArgumentParser("python -m lightning_noisegrad", description=__doc__)
    parser.add_argument("command", choices=["compare"])
    parser.add_argument("directories", nargs="+", help="log directories, or directories that contain them")
    parser.add_argument("--save", metavar="PATH", help="also write the comparison as an HTML page")
    arguments = parser.parse_args()
    try:
        comparison = compare(*arguments.directories)
        print_message(str(comparison))
        if arguments.save:
            comparison.save(arguments.save)
    except (SetupError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
