#!/bin/sh
# The host image's sudo, which asks nothing. The host's own may be missing or unreadable, and
# needs PAM. It takes the options that scripts use, and keeps the environment.
user=root login=
while [ $# -gt 0 ]; do
	case $1 in
	--) shift && break ;;
	-u | --user) user=$2 && shift ;;
	--user=*) user=${1#*=} ;;
	-u?*) user=${1#-u} ;;
	-p | --prompt) shift ;;
	--preserve-env* | --non-interactive | --set-home | --stdin) ;;
	-v | -k | -K | -l | -nv | -nl) [ $# -gt 1 ] || exit 0 ;;
	-*)
		if [ -n "$(echo "${1#-}" | tr -d EHnSis)" ]; then
			echo "sudo: $1 is not an option of this sandbox's sudo" >&2
			exit 1
		fi
		case $1 in *i*) login=-l ;; esac
		;;
	*) break ;;
	esac
	shift
done
entry=$(getent passwd "${user#\#}") || {
	echo "sudo: unknown user $user" >&2
	exit 1
}
user=${entry%%:*}
home=$(echo "$entry" | cut -d: -f6)
if [ $# -eq 0 ]; then set -- "${SHELL:-/bin/sh}" $login; fi
if [ -n "$login" ]; then cd "$home" || exit; fi
exec /usr/libexec/vivarium/setpriv --reuid "$user" --regid "$(id -g "$user")" --init-groups \
	env -u NPM_CONFIG_PREFIX HOME="$home" USER="$user" LOGNAME="$user" SUDO_USER="$(id -un)" SUDO_UID="$(id -u)" SUDO_GID="$(id -g)" "$@"
