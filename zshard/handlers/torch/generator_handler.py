"""torch's random generators."""

import torch

from zshard.handlers import table
from zshard.handlers.generator_handler import GET_AND_SET_STATE

table.register(GET_AND_SET_STATE, torch.Generator)
