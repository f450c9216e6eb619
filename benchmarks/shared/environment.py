"""The device and memory format of all benchmarks. Importing this module silences the libraries' logs."""

import logging
import warnings

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MEMORY_FORMAT = torch.channels_last  # small convolutional networks train faster in it

for _logger_name in ("pytorch_lightning", "lightning_fabric", "lightning"):
    logging.getLogger(_logger_name).setLevel(logging.ERROR)
logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning|captum|torch")
