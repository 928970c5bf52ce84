"""The same /items site on either framework. `extra` is the type of one more column, of which `show` makes JSON."""


def on_django(apps=(), extra=None, show=str, **settings):
    """`extra` is called once Django is set up. Gives the WSGI application and the model."""
    from django.db import models

    import django_rig

    django_rig.configure(apps, **settings)

    class Item(models.Model):
        __module__ = "__main__"
        name = models.TextField()
        value = extra() if extra else models.TextField(default="")

    django_rig.create_tables(Item)
    return django_rig.serve(django_rig.items_url(Item, lambda item: {"value": show(item.value)})), Item


def on_flask(extra=None, show=str, prepare=lambda engine: None):
    """`prepare` gets the engine before its first use. Gives the app, the model and the extension."""
    from flask_sqlalchemy import SQLAlchemy

    import flask_rig

    db = SQLAlchemy()
    app = flask_rig.create_app(db)

    class Item(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        name = db.Column(db.Text)
        value = db.Column(extra or db.Text)

    with app.app_context():
        prepare(db.engine)
    flask_rig.add_items(app, db, Item, lambda item: {"value": show(item.value)})
    return app, Item, db
