"""A training run on image files that has known defects for the HTML report to show."""

import shutil
from pathlib import Path

from PIL import Image
from torch.utils.data import DataLoader

from lightning_noisegrad import NoiseGradMonitor
from tests.helpers.image_files import ImageDirectoryDataset, write_random_images
from tests.helpers.models import ClassifierModule, build_small_cnn
from tests.helpers.training import run_fit

# Unescaped, this is a spreadsheet formula, an HTML element and a Jinja expression.
INJECTION_TEXT = "=<img src=x onerror=alert(1)>{{7*7}}"


def fit_on_photos(**monitor_options):
    """Fit on image files, and return the monitor and the path of the one mislabelled validation image.

    `val/cat/foreign.png` is an outlier. `INJECTION_TEXT` names a class, the OOD set and a hyperparameter,
    and other hyperparameters hold mock credentials.
    """
    for seed, class_name in enumerate(("cat", "dog", INJECTION_TEXT)):
        write_random_images(f"train/{class_name}", 32, seed)
    shutil.copytree("train", "val")
    mislabelled_path = min(Path("val/cat").iterdir()).rename(f"val/dog/wrong {INJECTION_TEXT}.png")
    Image.new("RGB", Image.open(mislabelled_path).size, "red").save("val/cat/foreign.png")
    write_random_images("night", 12, 3)

    module = ClassifierModule(build_small_cnn)
    module.hparams.update(
        {
            "rate": 0.03,
            INJECTION_TEXT: INJECTION_TEXT,
            "hub": {"api_key": "k3y"},
            "note": "long " * 30,
            "db": "db://me:pw@x",
        }
    )
    monitor = NoiseGradMonitor({INJECTION_TEXT: "night"}, **monitor_options)
    run_fit(
        monitor,
        module=module,
        train=DataLoader(ImageDirectoryDataset("train"), 16, shuffle=True),
        val=DataLoader(ImageDirectoryDataset("val"), 16),
        logger=True,
        max_epochs=4,
    )
    return monitor, mislabelled_path
