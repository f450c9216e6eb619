"""The cases that `scores` and `examples` run on, and the cached tables of their pooled features."""

from benchmarks.scenarios.cases import CASES, load_trained_scenario, split_validation_data
from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.results import has_cached_tensors, load_or_compute_tensors
from lightning_noisegrad.data.hashing import hash_rows
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.tasks.task_runner import TaskRunner


def create_case_parser(description):
    """Return a parser with the options that `select_cases` reads."""
    parser = create_argument_parser(description)
    parser.add_argument(
        "--set-aside", action="store_true", help="use the held-out networks, on which no score was designed"
    )
    parser.add_argument("--cached", action="store_true", help="skip the networks without cached features")
    parser.add_argument("names", nargs="*", help="use only the networks whose name contains one of these")
    return parser


def select_cases(options):
    """Return the names of the cases that the parsed `options` select."""
    case_names = [name for name, case in CASES.items() if case.is_held_out == options.set_aside]
    if options.cached:
        case_names = [name for name in case_names if has_cached_tensors(_get_cache_key(name))]
    case_names = filter_names(case_names, options.names)
    if not case_names:
        raise SystemExit("No network matches. Check the names, --set-aside and --cached.")
    return case_names


def parse_case_options(description):
    """Parse the command line, and return the names of the selected cases and the data directory."""
    options = create_case_parser(description).parse_args()
    return select_cases(options), options.data


def _get_cache_key(case_name):
    return f"detection/{case_name}, feature tables"


def load_feature_tables(case_name, data_directory):
    """Return the in-distribution table to fit on, the one to test on, and `{OOD set name: table}`."""

    def compute_tables():
        scenario = load_trained_scenario(case_name, data_directory)
        (fit_inputs, _), test_inputs = split_validation_data(scenario)
        scorer = Scorer(["novelty"])
        with TaskRunner.open(scenario.model, Inputs.from_value(fit_inputs)) as runner:

            def compute_table(tensor):
                inputs = Inputs.from_value(tensor)
                return {**scorer.compute_table(runner, inputs), "_content": hash_rows(inputs)}

            return (
                compute_table(fit_inputs),
                compute_table(test_inputs),
                {name: compute_table(inputs) for name, inputs in scenario.ood_sets.items()},
            )

    return load_or_compute_tensors(_get_cache_key(case_name), compute_tables)
