# Exported from notebooks/upkeep/02_doctor.md; last synced as d0207dd4dd69.
"""Commands for living with upgrades. None of them imports vLLM or torch."""
