"""The formats in which earlier releases saved their states, and the migrations from them."""

from metagrad_optax.serialization import classes

classes.publish_released_classes()
