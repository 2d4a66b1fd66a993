"""The families of published models. Each file holds what one family changes in model.py, and how it is stored."""
