"""`python -m pyllm`."""

from pyllm.cli import main

main()
