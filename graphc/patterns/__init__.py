"""Recognizing compositions for which there is a faster form, such as attention written out."""
