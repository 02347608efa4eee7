"""Keeps the programs and files of earlier releases working. Nothing else knows of them."""
