from .bucket import Bucket as Bucket
from .objects import Content as Content, Range as Range, Request as Request, Storage as Storage
from .opening import open_storage as open_storage
