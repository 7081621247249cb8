"""The parts of the backward that do not depend on how a chip multiplies."""
