from ckptscope.cli import main

main()
