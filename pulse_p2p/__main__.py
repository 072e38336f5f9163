from pulse_p2p.cli import main

main()
