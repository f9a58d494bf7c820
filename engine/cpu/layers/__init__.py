"""The parts that families are made of. Each function packs a stock module as a struct of `model.h`."""
