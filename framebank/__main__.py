from framebank.cli import main

main()
