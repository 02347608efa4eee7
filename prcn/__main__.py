from prcn.cli import main

main()
