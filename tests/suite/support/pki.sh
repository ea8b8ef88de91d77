# Certificates and revocation lists by openssl, in the current folder. NAME has NAME.pem and NAME.key.
set -e

CA=basicConstraints=critical,CA:TRUE
PEER='basicConstraints=CA:FALSE subjectAltName=IP:127.0.0.1'
PAST='-startdate 20000101000000Z -enddate 20010101000000Z'
FUTURE='-startdate 20900101000000Z -enddate 20910101000000Z'

# key NAME ALGORITHM [OPTION]
key() {
  openssl genpkey -algorithm "$2" ${3:+-pkeyopt "$3"} -out "$1.key"
}

# ca ISSUER EXTENSIONS FLAGS...
ca() {
  touch "$1.db"
  printf '%s\n' '[ca]' default_ca=own '[own]' "database=$1.db" "private_key=$1.key" "certificate=$1.pem" \
    new_certs_dir=. rand_serial=yes unique_subject=no default_md=sha256 default_days=30 default_crl_days=30 \
    policy=any '[any]' CN=optional DC=optional O=optional UID=optional emailAddress=optional \
    '[extensions]' $2 > ca.cnf
  shift 2
  openssl ca -batch -config ca.cnf "$@"
}

# issue NAME ISSUER EXTENSIONS FLAGS... A name that is issued again keeps its key.
issue() {
  name=$1 issuer=$2 extensions=$3
  shift 3
  [ -f "$name.key" ] || key "$name" ec ec_paramgen_curve:P-256
  [ "$name" != "$issuer" ] || set -- -selfsign "$@"
  openssl req -new -key "$name.key" -subj "/CN=$name" -out request.pem
  ca "$issuer" "subjectKeyIdentifier=hash $extensions" -extensions extensions -notext -preserveDN -in request.pem -out new.pem "$@"
  mv new.pem "$name.pem"
}

# revoke NAME ISSUER
revoke() {
  ca "$2" '' -revoke "$1.pem"
}

# list ISSUER [EXTENSIONS FLAGS...] adds to lists.pem. With no extensions, the list is of version 1.
list() {
  issuer=$1 extensions=${2-}
  shift $(($# > 1 ? 2 : 1))
  ca "$issuer" "$extensions" -gencrl ${extensions:+-crlexts extensions} "$@" >> lists.pem
}
