"""The options that say on which machine named clusters live."""

import argparse

from workers.client.site import Login, Site


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--via", metavar="HOST", help="the SSH host on which the cluster lives")
    parser.add_argument("--ssh-config", metavar="FILE", help="the ssh_config file for --via")
    parser.add_argument("--ssh-command", metavar="COMMAND", help="the ssh program for --via")


def site(arguments: argparse.Namespace) -> Site:
    return Site(Login(arguments.via, arguments.ssh_config, arguments.ssh_command))
