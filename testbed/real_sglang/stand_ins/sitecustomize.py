"""Lets torchvision import beside a CPU torch, for which its wheel has no operators to register."""

import sys
import types

sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")
